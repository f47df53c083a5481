"""The machinery that every ref stands on."""
