"""Serves the corridor's exported policy over HTTP, without distrl: python serve.py corridor.onnx PORT"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        observation = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        batch = {
            "observation/position": np.array([observation["position"]], np.float32),
            "observation/sign": np.array([observation["sign"]], np.int64),
        }
        (actions,) = session.run(["action"], batch)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"action": int(actions[0])}).encode() + b"\n")


HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
