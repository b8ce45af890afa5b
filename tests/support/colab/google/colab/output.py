import os
import re


def eval_js(script):
    """Answer `proxyPort` as the notebook's page would, for the one port that the stub proxy forwards."""
    assert re.match(rf"google\.colab\.kernel\.proxyPort\({os.environ['GRADIO_SERVER_PORT']}\b", script), script
    return os.environ["STUB_PROXY_ADDRESS"]
