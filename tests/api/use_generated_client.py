"""Submits a search, follows it and saves the winner's files, with a client generated from OpenAPI.

It runs in the generator's environment, which has no mixlab, and prints what it saw as JSON.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

from mixlab_client import AuthenticatedClient
from mixlab_client.api.default import (
    data_roots_v1_data_roots_get,
    events_v1_studies_id_events_get,
    model_file_v1_runs_id_model_name_get,
    model_v1_runs_id_model_get,
    plan_v1_plans_post,
    results_v1_studies_id_get,
    submit_study_v1_studies_post,
)
from mixlab_client.models import Study

requests = []
client = AuthenticatedClient(
    os.environ["MIXLAB_API_URL"],
    os.environ["MIXLAB_API_TOKEN"],
    raise_on_unexpected_status=True,
    httpx_args={"event_hooks": {"request": [lambda sent: requests.append(sent.url.path)]}},
)
study = Study.from_dict(json.loads(Path(sys.argv[1]).read_text()))
roots = data_roots_v1_data_roots_get.sync(client=client).roots
plan = plan_v1_plans_post.sync(client=client, body=study)
study_id = submit_study_v1_studies_post.sync(client=client, body=study).id

# The generator does not parse event streams, so this call returns when the stream ends.
stream = events_v1_studies_id_events_get.sync_detailed(study_id, client=client).content.decode()
events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data:")]

(tuning,) = results_v1_studies_id_get.sync(study_id, client=client).tuning
for file in model_v1_runs_id_model_get.sync(tuning.runs[0], client=client).files:
    answer = model_file_v1_runs_id_model_name_get.sync(tuning.runs[0], file.name, client=client)
    (path := Path("winner", file.name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(answer.payload.read())
    assert hashlib.sha256(path.read_bytes()).hexdigest() == file.sha256

seen = {"sent": study.to_dict(), "roots": roots, "planned": len(plan.runs), "id": study_id}
seen |= {"events": events, "requests": requests}
print(json.dumps(seen | {"winner": tuning.runs[0], "trials": len(tuning.trials)}))
