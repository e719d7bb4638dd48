"""The embedded forwarder. It knows NDN and nothing of dataflow."""
