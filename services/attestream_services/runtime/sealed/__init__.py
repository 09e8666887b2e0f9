"""Sealed content: the master key, the keys that it guards, and encrypting and opening what commits carry."""
