"""Flow control: the limits of each stream, when an instance pauses, and how much one turn should take.

`source_window` limits what a source that drops has under way in the whole flow.
"""
