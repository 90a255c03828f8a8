"""The extra `cpu`: SmolVLM's layers as OpenVINO graphs in int8. The torch classes are their reference."""
