"""What `tokenline serve` hands to BentoML.

BentoML looks in the working folder first, where another project's `service.py` may lie. So in a
checkout, our own folder goes before it.
"""

import pkgutil
import sys
from pathlib import Path

from tokenline.layout import SERVICE

if not SERVICE.startswith("tokenline."):
    sys.path.insert(0, str(Path(__file__).parents[2]))

Tokenline = pkgutil.resolve_name(SERVICE)
