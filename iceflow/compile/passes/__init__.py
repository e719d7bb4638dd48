"""The passes over a flow's whole graph. Each refuses a graph that could not run correctly, or annotates it.

- `cycles`: which actors form loops, and what each edge does to the loop counters.
- `epochs`: whether steps that work epoch by epoch get meaningful epochs.
- `tables`: how a `lookup` knows that its table is loaded.
- `event_time`: which edges must carry event times and watermarks.
- `lateness`: what counts as late for each `with_time`, and what happens to late records.
- `places`: how records keep their source's order across steps that deal them out before a `with_time`.
- `shedding`: the limits of sources that drop, and the edges on which their records are followed.
- `fixed_counts`: which actors cannot be rescaled.
- `columns`: where columns are carried, and where they become rows. It only informs `iceflow check`.
"""
