"""A site's own log. It may name a participant's file, so it never leaves the site."""

import logging

SITE_LOG = logging.getLogger("sottovoce.site")
