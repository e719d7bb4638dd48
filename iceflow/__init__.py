"""IceFlow: dataflow on Named Data Networking."""
