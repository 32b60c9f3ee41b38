"""Certificates, identities and invitations."""
