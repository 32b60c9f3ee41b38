"""The errors that the SuperLink itself gives in place of a site's reply."""

from flwr.common.constant import ErrorCode

EXPIRED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)
OFFLINE = ErrorCode.NODE_UNAVAILABLE
