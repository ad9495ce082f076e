"""What training and serving share: the schema, tables, the encoder, bundles and the runtime."""

import os

# ONNX Runtime's official builds upload telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
