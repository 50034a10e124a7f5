"""The five stages, the work directory, the cache and the workers."""
