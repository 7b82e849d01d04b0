"""A whole job in one call. The public names are exported by `tfp_bdl` itself."""
