"""Plain data that every layer uses: tags, event times, graphs, options and errors, and making text safe to show.

This package is internal, and may change in any release. Import its public names from `iceflow`.
"""

import logging

from iceflow.model.printable import make_record_harmless

# Every other package imports this one, so no entry point can log without the filter.
logging.getLogger("iceflow").addFilter(make_record_harmless)
