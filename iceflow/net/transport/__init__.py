"""A process's link to its forwarder: finding it, staying connected, exchanging packets and registering prefixes."""
