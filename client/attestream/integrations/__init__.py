"""One line for each agent framework. Each module needs its framework, and importing this one needs none."""
