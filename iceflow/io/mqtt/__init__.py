"""MQTT as a source and a sink. `connector` is the entry, and imports the modules that need paho on first use."""
