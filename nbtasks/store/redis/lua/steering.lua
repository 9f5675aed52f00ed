-- Stopping and resuming runs.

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
      step[FLAGS] = bit.bor(step[FLAGS], DOOMED)
      change(step)
    elseif step and step[STATE] > STAGED and step[STATE] < STARTED then
      revoke(step)
    end
  end
end

-- Returns 1 or 0 for the answer.
function operations.prune()
  local run, detail = unpaused_run()
  if not run then
    return detail or 0
  end
  local head = step_of(run, take())
  if not head or head[STATE] == SUCCESS then
    return 0
  end
  local ids = {unpack(ARGV, taken + 1)}
  local steps = load_steps(run, ids)
  for _, id in ipairs(ids) do
    local step = steps[id]
    if step and step[STATE] ~= STAGED then
      step[FLAGS] = bit.bor(step[FLAGS], step[STATE] == STARTED and TO_PRUNE + DOOMED or TO_PRUNE)
      change(step)
      if step[STATE] < STARTED then
        prune(step)
      end
    end
  end
  return 1
end

function operations.purge()
  local run, detail = unpaused_run()
  if not run then
    return detail or 0
  end
  local first, queue, count = tonumber(take()), take(), 0
  each_step(run, first, math.min(first + PIECE, run.size) - 1, function(step)
    if step[STATE] >= DELAYED and step[STATE] <= QUEUED and (queue or step[QUEUE]) == step[QUEUE] then
      revoke(step)
      count = count + 1
    end
  end)
  return count
end

-- Returns 1 or 0 for the answer, or nothing while the run has deferred work.
function operations.pause()
  local id, token = take(), take()
  local run = run_of(id)
  if not run or run.status == STAGING then
    return refuse('unknown', id)
  elseif run.status ~= PAUSED then
    if run.deferred > 0 and has_deferred() == 1 then
      return do_deferred()
    end
    run.status, run.pauser = PAUSED, token
    touch(run)
    redis.call('ZADD', prefix .. 'reviews', 'LT', now + GRACE_PERIOD, id)
  end
  return run.pauser == token and 1 or 0
end

local function paused_run()
  local run, token = run_of(take()), take()
  return run and run.status == PAUSED and run.pauser == token and run
end

local function reset(step, state, waits, cause)
  local run, was = step[RUN], step[STATE]
  set_state(step, state)
  step[WAITS], step[CAUSE], step[RETRIES], step[LOSSES] = waits, cause, 0, 0
  step[HOLDER], step[STARTED_AT], step[ENDED_AT] = '', 0, 0
  run.bytes = run.bytes - redis.call('HSTRLEN', run.key, 'v' .. step[ID])
  clear_value(step)
  release_blobs(step)
  -- Take the step out of the run's counts as what it was, and put it back as what it is.
  if was ~= STAGED then
    run.total = run.total - 1
  end
  if was > STAGED and was < SUCCESS then
    run.open = run.open - 1
  end
  if was == FAILURE or was == REVOKED then
    run.failed = run.failed - 1
  end
  if state ~= STAGED then
    run.total, run.open = run.total + 1, run.open + 1
  end
end

function operations.rewrite()
  local run = paused_run()
  if not run then
    return refuse('not paused')
  end
  touch(run)
  for _, fields in ipairs(cmsgpack.unpack(take())) do
    local id, state, new_call, set_flags, clear_flags, floor, uses, waits, cause, cap, needs = unpack(fields, 1, 11)
    local step = step_of(run, id)
    if step then
      step[FLAGS] = bit.bor(bit.band(step[FLAGS], bit.bnot(clear_flags)), set_flags)
      step[FLOOR], step[USES] = floor, uses
      change(step)
      if state or step[STATE] ~= STARTED then
        local definition = redis.call('HGET', run.key, 'd' .. id) or ''
        run.fields['d' .. id] = new_call .. string.sub(definition, string.find(definition, '\0', 1, true) or 1)
      end
      if state then
        reset(step, state, waits, cause)
        if needs then -- only now that it has left its lane
          run.fields['w' .. id] = needs
          step[FLAGS] = bit.bor(bit.band(step[FLAGS], bit.bnot(HAS_NEEDS)), needs == '' and 0 or HAS_NEEDS)
        end
      end
      if cap then
        step[FLAGS], run.fields['k' .. step[TASK]] = bit.bor(step[FLAGS], CAPPED), cap
        file_capped(step, step[STATE])
      end
    end
  end
end

function operations.unpause()
  local run = paused_run()
  if run then
    run.status, run.owner, run.fields.c = ACTIVE, take(), take()
    log(run, RESUMED, ANY_STEP, '')
    defer(run, REOPEN, 0, run.size - 1)
  end
end

function operations.swap_context()
  local run, old, new = run_of(take()), take(), take()
  local found = run and redis.call('HGET', run.key, 'c')
  if found == old then
    redis.call('HSET', run.key, 'c', new)
  end
  return found == old or found == new
end

-- Moves a piece of the steps, and says whether there are more.
function operations.hand_over()
  local run, owner, new_owner, first = run_of(take()), take(), take(), tonumber(take())
  if run and first == 0 and run.owner == owner then
    run.owner, run.dirty = new_owner, true
  end
  if not run or run.owner ~= new_owner then
    return false
  end
  each_step(run, first, math.min(first + PIECE, run.size) - 1, function(step)
    if step[OWNER] == owner and step[STATE] >= DELAYED and step[STATE] <= STARTED then
      local has_ticket = step[STATE] < STARTED
      if has_ticket then
        file_ticket(step, false)
      end
      local is_capped = step[STATE] == QUEUED and bit.band(step[FLAGS], CAPPED) ~= 0
      if is_capped then
        file_capped(step, WAITING)
      end
      step[OWNER] = new_owner
      if is_capped then
        file_capped(step, QUEUED)
      end
      if has_ticket then
        file_ticket(step, true)
      end
      change(step)
    end
  end)
  return first + PIECE < run.size
end

function operations.set_interval()
  redis.call('HSET', prefix .. 'gates', take(), struct.pack(GATE_FORMAT, 0, 0, tonumber(take())))
end

function operations.set_cap()
  local task, cap = take(), take()
  if cap == '' then
    redis.call('HDEL', prefix .. 'caps', task)
  else
    redis.call('HSET', prefix .. 'caps', task, cap)
  end
  local gate = redis.call('HGET', prefix .. 'gates', task)
  if gate then -- its `wake` comes at once
    redis.call('HSET', prefix .. 'gates', task, string.sub(gate, 1, 8) .. struct.pack('<d', 0) .. string.sub(gate, 17))
  end
end
