"""Everything that shows people how a flow is doing. All of it works from the run's report, a JSON document.

- `report_rows` and `health` read one report: the state of each instance, and the problems.
- `analysis` compares reports over time, to find rates and the bottleneck.
- `terminal` is `iceflow top`, `page` is the live web page, and `http` serves that page and the metrics.
- `figures`, `text` and `tables` do the formatting that those views share.
"""
