"""What `tokenline serve` hands to BentoML, which imports it from a folder of ours."""

import os
import pkgutil

from tokenline.cli.serve import WORKING_FOLDER
from tokenline.layout import SERVICE

os.chdir(os.environ[WORKING_FOLDER])  # relative paths are the user's; the import path stays ours
Tokenline = pkgutil.resolve_name(SERVICE)
