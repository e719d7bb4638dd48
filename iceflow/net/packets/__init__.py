"""NDN's wire format, as functions on bytes: TLV elements, names, Interest and Data packets, and link-layer frames."""
