-- Stopping and resuming runs, and waiting for them.

function operations.drain()
  do_chore()
  return has_chores()
end

function operations.cancel()
  local run = run_of(take())
  if run and run.open > 0 then
    cancel(run)
  end
end

local function unpaused_run()
  local run = run_of(take())
  if run and run.status == PAUSED then
    return nil, refuse('paused', run.id)
  end
  return run
end

function operations.revoke()
  local run, detail = unpaused_run()
  if not run then
    return detail
  end
  local ids = {unpack(ARGV, taken + 1)}
  local steps = load_steps(run, ids)
  for _, id in ipairs(ids) do
    local step = steps[id]
    if step and step[STATE] == STARTED then
      step[FLAGS] = bor(step[FLAGS], DOOMED)
      change(step)
    elseif step and step[STATE] > STAGED and step[STATE] < STARTED then
      revoke(step)
    end
  end
end

function operations.purge()
  local run, detail = unpaused_run()
  if not run then
    return detail or 0
  end
  local first, queue, count = tonumber(take()), take(), 0
  each_step(run, first, min(first + PIECE, run.size) - 1, function(step)
    if step[STATE] >= DELAYED and step[STATE] <= QUEUED and (queue or step[QUEUE]) == step[QUEUE] then
      revoke(step)
      count = count + 1
    end
  end)
  return count
end

-- Returns 1 or 0 for the answer, or nothing while the run has chores.
function operations.pause()
  local id, token = take(), take()
  local run = run_of(id)
  if not run or run.status == STAGING then
    return refuse('unknown', id)
  elseif run.status ~= PAUSED then
    if run.chores > 0 and has_chores() == 1 then
      return do_chore()
    end
    run.status, run.pauser = PAUSED, token
    touch(run)
    call('ZADD', prefix .. 'reviews', 'LT', now + PATIENCE, id)
  end
  return run.pauser == token and 1 or 0
end

local function paused_run()
  local run, token = run_of(take()), take()
  return run and run.status == PAUSED and run.pauser == token and run
end

local function reset(step, state, waits, cause)
  local run, was, stays = step[RUN], step[STATE], state ~= STAGED and 1 or 0
  set_state(step, state)
  step[WAITS], step[CAUSE], step[RETRIES], step[LOSSES] = waits, cause, 0, 0
  step[HOLDER], step[STARTED_AT], step[ENDED_AT] = '', 0, 0
  run.bytes = run.bytes - call('HSTRLEN', run.key, 'v' .. step[ID])
  clear_value(step)
  release_blobs(step)
  run.total = run.total + stays - (was ~= STAGED and 1 or 0)
  run.open = run.open + stays - (was > STAGED and was < SUCCESS and 1 or 0)
  run.failed = run.failed - ((was == FAILURE or was == REVOKED) and 1 or 0)
end

function operations.rewrite()
  local run = paused_run()
  if not run then
    return refuse('not paused')
  end
  touch(run)
  for i = taken + 1, #ARGV do
    local id, state, set_flags, clear_flags, floor, uses, waits, cause, new_call = read(CHANGE_FORMAT, ARGV[i])
    local step = step_of(run, id)
    if step then
      step[FLAGS], step[FLOOR], step[USES] = bor(band(step[FLAGS], bit.bnot(clear_flags)), set_flags), floor, uses
      change(step)
      if state >= 0 or step[STATE] ~= STARTED then
        local definition = call('HGET', run.key, 'd' .. id) or ''
        run.fields['d' .. id] = new_call .. sub(definition, string.find(definition, '\0', 1, true) or 1)
      end
      if state >= 0 then
        reset(step, state, waits, cause)
      end
    end
  end
end

function operations.unpause()
  local run = paused_run()
  if run then
    run.status, run.owner, run.fields.c = ACTIVE, take(), take()
    log(run, RESUMED, ANY_STEP, '')
    add_chore(run, REOPEN, 0, run.size - 1)
  end
end

function operations.set_interval()
  call('HSET', prefix .. 'gates', take(), pack(GATE_FORMAT, 0, 0, tonumber(take())))
end

local function with_bell(bells)
  return string.find(bells, bell, 1, true) and bells or bells .. bell
end

-- These two say whether there is still something to wait for.

function operations.listen_to_step()
  local run = run_of(take())
  local step = run and step_of(run, take())
  if step and step[STATE] < SUCCESS then
    step[LISTENERS] = with_bell(step[LISTENERS])
    change(step)
    return true
  end
end

function operations.listen_to_log()
  local run = run_of(take())
  if run and run.events <= tonumber(take()) then
    run.listeners, run.dirty = with_bell(run.listeners), true
    return true
  end
end
