"""HTTP in front of the services. It holds no state, and reaches them as any NATS client would."""
