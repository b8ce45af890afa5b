"""Finding, downloading, mapping and quantising a model's weights."""
