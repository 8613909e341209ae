// Commits the target's choices for as long as the drafts agreed with them. With no draft, that is one token.
// The work is a short chain of dependent steps, so a lane takes one thread; the block's size tells the row count.

KERNEL(64) verify(
    const Options* __restrict__ options,
    const int* __restrict__ choices,     // [rows]
    const float* __restrict__ logprobs,  // [rows]
    State* state,
    int* history) {
  const int lane = threadIdx.x;
  int first = 0, rows = 0;
  for (int before = 0; before <= lane && lane < LANES; before++) {
    first += rows;
    rows = live_rows(state + before, blockDim.x - first);
  }
  __syncthreads();  // every lane has found its rows before any state changes
  if (rows == 0) return;
  state += lane, options += lane, history += lane * STRIDE, choices += first, logprobs += first;

  int count = state->count, status = RUNNING, accepted = 0;
  for (int i = 0; i < rows; i++) {
    const int token = choices[i];
    if (token < 0) {
      status = token == NOT_FINITE ? BAD_LOGITS : NO_CHOICE;
      break;
    }
    const bool agreed = i + 1 < rows && history[count] == token;
    history[count] = token;
    state->recent_tokens[count % RECENT] = token;
    state->recent_logprobs[count % RECENT] = logprobs[i];
    count++;
    accepted += agreed;
    if (count == state->limit) status = AT_LIMIT;
    for (int s = 0; s < options->stop_count; s++)
      if (token == options->stop[s]) status = STOPPED;
    if (!agreed || status != RUNNING) break;
  }

  // KV cache rollback. The new count leaves out the target's rows of rejected drafts, and later steps overwrite them.
  // The draft model's rows from the old pending token on came from its own guesses, right or wrong.
  state->draft_length = min(state->draft_length, state->count - 1);
  state->count = count;
  state->status = status;
  state->drafts = 0;
  state->passes += 1;
  state->drafted += rows - 1;
  state->accepted += accepted;
}
