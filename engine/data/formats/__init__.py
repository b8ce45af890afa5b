"""File formats to records. Nothing here knows what a record means."""
