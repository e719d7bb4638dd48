"""Named Data Networking (NDN) for one process: names, packets, the link to a forwarder, fetching, signing and trust.

In NDN a packet has a name and no address. A consumer pulls, much as a Kafka consumer does, but it asks the network for
a name, and not a particular broker for an offset. These are NDN's words:

- A *name* is a path of components, such as /app/words/1/seg=0. A *prefix* is the start of a name.
- An *Interest* requests one packet by name. It stays *pending* until it is answered or its *lifetime* ends, so it can
  also serve as a long poll. Its random *nonce* tells a retry from a copy that has looped.
- A *Data* packet answers an Interest. It is signed and holds at most 8800 bytes, so larger content is cut into
  *segments*. Since the packet itself is signed, any cache on the way may answer in place of the producer.
- A *Nack* tells the consumer that an Interest could not be forwarded.
- A *forwarder* is a router. NFD and NDNd are the well-known ones, and `iceflow.forwarder` is ours. A *face* is a link
  to or from a forwarder. A producer *registers* a prefix to be sent the Interests under it.
- A *forwarding hint* is a second name in an Interest that says where the producer is. Forwarders then route by the
  hint.

`packets` encodes and parses, `transport` talks to the forwarder, `security` signs, verifies and encrypts, and
`fetching` retries until content has arrived.

This package is internal and may change in any release, except for the names that `iceflow.sync` exports.
"""
