"""How the parties write a host and a port."""


def address(host: str, port: int) -> str:
    """Join them as a URL does, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
