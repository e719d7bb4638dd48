"""The bundled applications' YAML files."""
