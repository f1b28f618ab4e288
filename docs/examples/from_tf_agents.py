"""A TF-Agents program that joins a live run of CartPole as its collector, and looks into its replay.

python from_tf_agents.py HOST:PORT ROOT_DIR SEQUENCE_LENGTH
"""

import sys
import threading

import reverb
import tensorflow as tf
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments import suite_gym
from tf_agents.experimental.distributed.reverb_variable_container import ReverbVariableContainer
from tf_agents.policies.py_tf_eager_policy import SavedModelPyTFEagerPolicy
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tf_agents.train.utils.train_utils import create_train_step, wait_for_file

import distrl

server, root, length = sys.argv[1], sys.argv[2], int(sys.argv[3])

# The learner exports a policy as it starts. Its newest weights are in the variable container.
wait_for_file(f"{root}/policies/main/collect/saved_model.pb", sleep_time_secs=1, num_retries=600)
policy = SavedModelPyTFEagerPolicy(f"{root}/policies/main/collect", load_specs_from_pbtxt=True)
variables = {"policy_variables": tuple(policy.variables()), "train_step": create_train_step()}
container = ReverbVariableContainer(server, table_names=["variable_container/main"])

# An item of `length` steps has one row more.
signature = reverb.Client(server).server_info()["episodes/main"].signature
spec = tf.nest.map_structure(lambda column: tf.TensorSpec(column.shape[1:], column.dtype), signature)
buffer = ReverbReplayBuffer(spec, "episodes/main", length + 1, server_address=server)
# A reader waits its turn beside the learner, and only new steps let either go on. So it needs a thread of its own.
seen = []
threading.Thread(target=lambda: seen.extend(item for item, _ in buffer.as_dataset().take(1)), daemon=True).start()

env = suite_gym.load("CartPole-v1")
observer = distrl.SequenceObserver(server, "episodes/main", length)
driver = PyDriver(env, policy, observers=[observer], max_steps=256)
time_step = env.reset()
try:
    while True:
        container.update(variables, "variable_container/main")
        time_step, _ = driver.run(time_step)
except distrl.RunError:  # The observer raises it once training has ended, or at the start if `length` is wrong.
    if not seen:
        raise
print(f"Collected until update {int(variables['train_step'])}. An item's observations: {seen[0].observation.shape}.")
