"""Signing, verifying and encrypting.

Each application has a *trust anchor*, which is its own certificate authority. The anchor issues a key and a certificate
to each node, and a *trust schema* says which key may sign which name. Protocol code sees all of this through the
`Trust` interface in `signing`.
"""
