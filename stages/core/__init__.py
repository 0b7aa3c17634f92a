"""Config, tables, the artifact store, the plan and the worker protocol. No torch."""
