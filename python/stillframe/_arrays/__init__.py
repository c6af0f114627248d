"""The array libraries, each behind the protocol of protocol.py."""
