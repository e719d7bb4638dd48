"""What a resumed run, or another node of the run, must agree with, and what an upgrade may change.

fingerprint     all about a flow that gives its stored state its meaning
input_digests   the same about its bounded inputs
matching        which stored step each step of a changed flow continues
upgrade         what an upgrade keeps, starts, drops or refuses
"""
