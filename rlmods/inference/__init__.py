"""The inference engine: a scheduler, a paged KV cache and a model runner, behind `TransformersWrapper`."""
