"""Running one version's graphs: the engine, its measured costs, and its cache of towers."""
