"""What a resumed run, or another node of the run, must agree with, and what an upgrade may change.

fingerprint     all about a flow that gives its stored state its meaning
input_digests   the same about its bounded inputs
paths           following the edges of a fingerprint
matching        which stored step each step of a changed flow continues
objections      why a kept or a new step could not give the right results
upgrade         what an upgrade keeps, starts, drops or refuses
"""
