"""Keep a host's last good checkpoint from being lost."""
