"""Serves an exported policy that has no memory over HTTP, without distrl: python serve.py policy.onnx PORT"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
fields = json.loads(session.get_modelmeta().custom_metadata_map["observation_space"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        observation = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        batch = {name: np.array([observation[name.split("/")[-1]]], field["dtype"]) for name, field in fields.items()}
        (actions,) = session.run(["action"], batch)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"action": actions[0].tolist()}).encode() + b"\n")


HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
