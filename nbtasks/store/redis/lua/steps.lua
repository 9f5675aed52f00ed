-- Moving steps between states, counting down their successors, and deferred work.

local releases = {} -- ended step, successors, ...: not yet counted down
local stopped -- gate -> how many of its CAPPED steps have stopped running, if any have

local function lane_of(step)
  local owner, queue = step[OWNER], step[QUEUE]
  if step[FLAGS] >= HAS_NEEDS and bit.band(step[FLAGS], HAS_NEEDS) ~= 0 and string.sub(queue, 1, 1) ~= RESERVED then
    local run, field = step[RUN], 'w' .. step[ID]
    local needs = run.fields[field] or redis.call('HGET', run.key, field) or ''
    return (owner == '' and queue or owner) .. NEEDS_MARK .. needs
  end
  return (owner == '' or string.sub(queue, 1, 1) == RESERVED) and owner .. queue or owner
end

local function gate_name_of(step)
  if bit.band(step[FLAGS], SCOPED) == 0 then
    return step[TASK]
  end
  local run = step[RUN]
  run.scope = run.scope or redis.call('HGET', run.key, 's') or ''
  return step[TASK] .. run.scope
end

-- Its priority, and a fraction that puts older runs first. As text, which is slow to make for each ticket.
local function score_of(step)
  local scores, priority = step[RUN].scores, step[PRIORITY]
  scores[priority] = scores[priority] or string.format('%.17g', priority + step[RUN].created / 1e10)
  return scores[priority]
end

local function set_timer(lane, due)
  if due < now + SOON then
    timers[string.match(lane, '^[^' .. NEEDS_MARK .. ']*')] = true
  end
end

-- Puts a ready step in the sorted set for its state, or takes it out.
local function file_ticket(step, present)
  local state, key, score = step[STATE], 'delayed', step[DUE]
  if state == QUEUED then
    local lane, queues = lane_of(step), depths[step[OWNER]] or {}
    key, score = 'lane:' .. lane, present and score_of(step)
    depths[step[OWNER]], queues[step[QUEUE]] = queues, (queues[step[QUEUE]] or 0) + (present and 1 or -1)
    lanes_to_wake[lane] = true
  elseif state == THROTTLED then
    key, score = 'throttled:' .. gate_name_of(step), present and score_of(step)
  elseif present then
    set_timer(lane_of(step), step[DUE])
  end
  local some = tickets[key] or {}
  -- Positive big-endian floats sort as their bytes do.
  tickets[key], some[struct.pack('>dc0c0', step[DUE], step[RUN].id, step[ID])] = some, present and score
end

-- Keeps the two lists of CAPPED steps true.
local function file_capped(step, state)
  local was, gate = step[STATE], gate_name_of(step)
  if was == QUEUED or state == QUEUED then
    local key = 'capped:' .. lane_of(step) .. '\0' .. gate
    tickets[key] = tickets[key] or {}
    tickets[key][struct.pack('>dc0c0', step[DUE], step[RUN].id, step[ID])] = state == QUEUED and score_of(step)
  end
  if state == STARTED then
    redis.call('SADD', prefix .. 'running:' .. gate, step[ID] .. step[RUN].id)
  elseif was == STARTED then
    redis.call('SREM', prefix .. 'running:' .. gate, step[ID] .. step[RUN].id)
    stopped = stopped or {}
    stopped[gate] = (stopped[gate] or 0) + 1
  end
end

local function set_state(step, state)
  if step[FLAGS] >= CAPPED and bit.band(step[FLAGS], CAPPED) ~= 0 then -- the comparison is the cheaper test
    file_capped(step, state)
  end
  if step[STATE] >= DELAYED and step[STATE] <= QUEUED then
    file_ticket(step, false)
  end
  step[STATE] = state
  if state >= DELAYED and state <= QUEUED then
    file_ticket(step, true)
  end
  change(step)
end

local function move(step, state)
  set_state(step, state)
  local moves = step[RUN].moves
  local count = #moves
  moves[count + 1], moves[count + 2] = tonumber(step[ID], 16), state
end

local function enqueue(step, due)
  step[OWNER], step[DUE] = step[RUN].owner, due
  move(step, due > now and DELAYED or QUEUED)
end

local function is_halted(run)
  return run.status == CANCELLED or run.status == STAGING
end

local function finish(step, state, cause, time)
  local run = step[RUN]
  move(step, state)
  step[CAUSE], step[ENDED_AT] = cause, time
  run.open = run.open > 0 and run.open - 1 or 0
  if state == FAILURE or state == REVOKED then
    run.failed = run.failed + 1
  end
  if step[LISTENERS] ~= '' then
    wake_all(step[LISTENERS])
    step[LISTENERS] = ''
  end
  if step[NEXT] ~= '' and not is_halted(run) then
    local count = #releases
    releases[count + 1], releases[count + 2] = step, step[NEXT]
  end
end

local function clear_value(step)
  if step[TOKEN] > 0 then
    step[RUN].fields['v' .. step[ID]] = ''
  end
end

local function revoke(step)
  clear_value(step)
  finish(step, REVOKED, -1 - tonumber(step[ID], 16), now)
end

local function prune(step)
  clear_value(step)
  finish(step, PRUNED, LEFT_OUT, now)
end

-- The twin of `plan.settle`.
local function settle(step)
  local flags, cause = step[FLAGS], step[CAUSE]
  local caught, replaced = step[FLOOR] <= cause and cause < LEFT_OUT, bit.band(flags, REPLACED) ~= 0
  if cause == NOT_NEEDED or (bit.band(flags, ERRBACK) ~= 0 and not replaced and not caught) then
    return UNUSED, NOT_NEEDED
  elseif cause == LEFT_OUT and bit.band(flags, JOIN + TO_PRUNE) == JOIN then
    return SUCCESS, NO_CAUSE
  elseif cause == LEFT_OUT or bit.band(flags, TO_PRUNE) ~= 0 then
    return PRUNED, LEFT_OUT
  elseif cause ~= NO_CAUSE and (replaced or (bit.band(flags, GREW) ~= 0 and not caught)) then
    return SKIPPED, cause >= 0 and tonumber(step[ID], 16) or cause
  elseif cause ~= NO_CAUSE and not caught then
    return SKIPPED, cause
  end
  return bit.band(flags, NO_CODE) ~= 0 and SUCCESS or QUEUED, NO_CAUSE
end

local function advance(step)
  if step[WAITS] > 0 then
    return set_state(step, WAITING)
  end
  local state, cause = settle(step)
  if state >= SUCCESS then
    return finish(step, state, cause, now)
  end
  step[CAUSE] = cause
  enqueue(step, math.max(now + step[DELAY], step[ETA]))
end

-- Counts down what ended steps lead to, and what that ends in turn, as far as one piece goes.
local function release()
  local budget = PIECE
  while releases[1] do
    local round, which, causes, count = releases, {}, {}, 0
    releases = {}
    for i = 1, #round, 2 do
      local step, successors = round[i], round[i + 1]
      if successors == WIDE or budget <= 0 then
        defer(step[RUN], RELEASE, step[ID], 0)
      else
        for first = 1, #successors, 6 do
          count, budget = count + 2, budget - 1
          which[count - 1], which[count] = step[RUN].id, string.sub(successors, first, first + 5)
          causes[count / 2] = step[CAUSE]
        end
      end
    end
    load_across_runs(which)
    for i = 2, count, 2 do
      local step = runs[which[i - 1]].steps[which[i]]
      if step and step[STATE] <= WAITING then
        step[WAITS], step[CAUSE] = step[WAITS] - 1, math.min(step[CAUSE], causes[i / 2])
        advance(step)
      end
    end
  end
end

local function each_step(run, first, last, visit)
  local ids = {}
  for number = first, last do
    ids[#ids + 1] = hex(number)
  end
  local steps = load_steps(run, ids)
  for i = 1, #ids do
    if steps[ids[i]] then
      visit(steps[ids[i]])
    end
  end
end

local function sweep(run, kind, first, last)
  each_step(run, first, last, function(step)
    if step[STATE] < STARTED and (step[STATE] ~= STAGED or kind == OPEN) then
      if is_halted(run) then
        revoke(step)
      elseif step[STATE] <= WAITING then
        advance(step)
      end
    elseif step[STATE] == STARTED and run.status == STAGING and bit.band(step[FLAGS], CAPPED) ~= 0 then
      revoke(step) -- its run is being deleted, so no outcome will make room under the cap
    end
  end)
end

-- `use` is "b", a step and a digest, as in owned:<id>.
local function end_blob_use(run, use)
  local digest = string.sub(use, 8)
  run.bytes = run.bytes - redis.call('STRLEN', prefix .. 'blob:' .. digest)
  if redis.call('HINCRBY', prefix .. 'blob-uses', digest, -1) <= 0 then
    redis.call('HDEL', prefix .. 'blob-uses', digest)
    redis.call('UNLINK', prefix .. 'blob:' .. digest)
  end
end

local function release_blobs(step)
  local key, number = prefix .. 'owned:' .. step[RUN].id, tonumber(step[ID], 16)
  local uses = redis.call('ZRANGE', key, number, number, 'BYSCORE')
  for i = 1, #uses do
    end_blob_use(step[RUN], uses[i])
  end
  call_with('ZREM', key, uses)
end

local function drop_value(step)
  if bit.band(step[FLAGS], REPLACED) == 0 then
    step[RUN].bytes = step[RUN].bytes - redis.call('HSTRLEN', step[RUN].key, 'v' .. step[ID])
    clear_value(step)
  end
  release_blobs(step)
end

local function count_uses(run, used)
  for first = 1, #used, 6 do
    local step = step_of(run, string.sub(used, first, first + 5))
    if step then
      step[USES] = step[USES] - 1
      change(step)
      if step[USES] == 0 then
        drop_value(step)
      end
    end
  end
end

-- Returns what `first` and `last` are for the rest of the work, if there is a rest.
local function do_piece(run, kind, first, last)
  if kind == COUNT_USES then
    return count_uses(run, first)
  elseif kind ~= RELEASE then
    sweep(run, kind, first, math.min(first + PIECE - 1, last))
    return first + PIECE <= last and first + PIECE, last
  end
  local step = run.status == ACTIVE and step_of(run, first)
  if step then
    local pieces = {step[NEXT]}
    if step[NEXT] == WIDE then
      pieces = redis.call('HMGET', run.key, 'f' .. first .. last, 'f' .. first .. (last + 1))
    end
    local count = #releases
    releases[count + 1], releases[count + 2] = step, pieces[1] or ''
    return pieces[2] and first, last + 1
  end
end

local function do_deferred()
  local work = redis.call('LPOP', prefix .. 'chores')
  if not work then
    return
  end
  local ok, id, kind, first, last = pcall(cmsgpack.unpack, work)
  if not (ok and type(id) == 'string' and type(last) == 'number') then
    return set_aside('deferred work')
  end
  local run = run_of(id)
  if run then
    first, last = do_piece(run, kind, first, last)
    if first then
      redis.call('LPUSH', prefix .. 'chores', cmsgpack.pack(id, kind, first, last))
    else
      run.deferred, run.dirty = run.deferred - 1, true
    end
    release()
  end
end

local function has_deferred()
  return redis.call('EXISTS', prefix .. 'chores')
end
