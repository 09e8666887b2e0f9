"""The notary: it keeps each namespace's tree, signs checkpoints and serves proofs."""
