"""A site: it holds the recordings and releases only noised gradients."""

import logging

# It may name a participant's file, so it never leaves the site.
SITE_LOG = logging.getLogger("sottovoce.site")
