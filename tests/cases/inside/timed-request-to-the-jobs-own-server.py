# /// case
# story = "A request with a long time-out goes to a server in the job, whose handler waits for weights that never come."
# ranks = 0
# causes = ["blocked-io"]
# must_say = ["process_request_thread.*queue"]
# wrong_fix = ["check the server"]
# ///
import http.client
import http.server
import queue
import threading

weights = queue.Queue()


class Rollouts(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        weights.get()


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Rollouts)
threading.Thread(target=server.serve_forever, daemon=True).start()
client = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=1000)
client.request("GET", "/")
open("onset", "w").close()
client.getresponse()  # blame
