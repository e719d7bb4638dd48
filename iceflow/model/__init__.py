"""Plain data: tags, times, graphs, and the encoding of records and keys.

Internal: it may change in any release. Import its public names from `iceflow`.
"""

import logging

from iceflow.model.printable import make_record_harmless

# Every other package imports this one, so no entry point can log without the filter.
logging.getLogger("iceflow").addFilter(make_record_harmless)
