"""The fork server imports this last, so that workers' collections skip the modules' objects."""

import gc

gc.freeze()
