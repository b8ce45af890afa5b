"""The part of the Data tab that teaches documents: writing questions, reviewing them, and the system prompt."""
