-- An executor's one call for each batch: outcomes in, a piece of the deferred work, and its next steps out.

local function queue_due_steps()
  write_tickets('delayed')
  local due = tonumber(redis.call('ZRANGE', prefix .. 'delayed', 0, 0, 'WITHSCORES')[2]) or math.huge
  next_look = math.min(next_look, due)
  if due <= now then
    local found = redis.call('ZRANGE', prefix .. 'delayed', '-inf', now, 'BYSCORE', 'LIMIT', 0, PIECE)
    for _, step in ipairs(steps_of(found, 'delayed', DELAYED)) do
      move(step, QUEUED)
    end
  end
end

local function is_batchable(step)
  return bit.band(step[FLAGS], ALONE + CAPPED) == 0 and interval_of(step) == 0 and not cap_override_of(step)
    and not is_halted(step[RUN])
end

-- The steps at the front that cannot start, the batch after them, and how many tickets it looked at.
local function look_through(turn, batches, others, budget)
  local refused, batch, size, seen, window = {}, {}, 0, 0, 1
  repeat
    local steps, count = steps_in_turn(turn, seen, window)
    seen = seen + count
    for i = 1, #steps do
      local step = steps[i]
      if size > 0 then
        if step[TASK] ~= batch[1][TASK] or not is_batchable(step) then
          return refused, batch, seen
        end
      elseif is_halted(step[RUN]) or must_wait(step) then
        refused[#refused + 1] = step
      else
        size = is_batchable(step) and math.max(1, math.min(batches[step[TASK]] or others, PIECE)) or 1
      end
      if size > 0 then
        batch[#batch + 1] = step
        if #batch == size then
          return refused, batch, seen
        end
      end
    end
    -- The window widens as it goes, since a batch often ends at its second step.
    local is_exhausted = count < window or turn.only_ticket
    window = math.min(8 * window, size > 0 and size - #batch or budget - seen)
  until is_exhausted or seen >= budget
  return refused, batch, seen
end

local function turn_away(steps)
  for i = 1, #steps do
    next_look = 0
    if is_halted(steps[i][RUN]) then
      revoke(steps[i])
    else
      throttle(steps[i])
    end
  end
end

local function pick(lane, batches, others)
  local budget = PIECE
  while budget > 0 do
    local turn = next_turn('lane:' .. lane, QUEUED)
    if not turn then
      break
    end
    local refused, batch, seen = look_through(turn, batches, others, budget)
    turn_away(refused)
    budget = seen > 0 and budget - seen or 0
    if batch[1] then
      end_turn(turn, batch)
      return interval_of(batch[1]) == 0 and batch or {pass_gate(batch[1])}
    elseif budget <= 0 then
      end_turn(turn, refused) -- others do not wait until all of a large run is throttled
    end
  end
  return {}
end

-- Says whether this executor is the one to wake for the next timer, and takes the job where it is vacant.
local function keeps_time(lanes)
  local is_timekeeper = false
  for _, lane in ipairs(lanes) do
    if (timekeeper_of(lane) or waiter) == waiter then
      redis.call('SET', prefix .. 'timekeeper:' .. lane, waiter, 'EX', TIMEKEEPER_TERM)
      is_timekeeper = true
    end
  end
  return is_timekeeper
end

local function go_idle(lanes)
  for _, lane in ipairs(lanes) do
    redis.call('ZADD', prefix .. 'idle:' .. lane, now, waiter)
  end
  if next_look > now and not (next_look < now + SOON and keeps_time(lanes)) then
    next_look = math.huge
  end
end

local function go_to_work(lanes, idled_in)
  for _, lane in ipairs(lanes) do
    lanes_to_wake[lane] = true -- it may have been woken for another lane than it took from
  end
  if next_look < now + SOON then
    for _, lane in ipairs(idled_in) do
      timers[lane] = timers[lane] or false
    end
  end
end

local function queue_what_is_due()
  if tickets.delayed
    or redis.call('EXISTS', prefix .. 'chores', prefix .. 'delayed', prefix .. 'gates', prefix .. 'caps') > 0 then
    do_deferred()
    queue_due_steps()
    open_gates()
    next_look = has_deferred() == 1 and 0 or next_look
  end
end

-- Returns them as a hold lists them.
local function start(holder, steps)
  local held = {}
  for i = 1, #steps do
    local step = steps[i]
    if cap_override_of(step) then -- one that was sent with no cap has to be counted too
      step[FLAGS] = bit.bor(step[FLAGS], CAPPED)
    end
    clear_value(step)
    step[TOKEN], step[HOLDER], step[STARTED_AT] = step[TOKEN] + 1, holder, now
    move(step, STARTED)
    held[2 * i - 1], held[2 * i] = step[RUN].id, step[ID]
  end
  return held
end

local function claim(holder, hold)
  local lanes, batches, others, steps = {}, {}, tonumber(take()), {}
  for i = 1, tonumber(take()) do
    lanes[i] = take()
  end
  for i = taken + 1, #ARGV, 2 do
    batches[ARGV[i]] = tonumber(ARGV[i + 1])
  end
  queue_what_is_due()
  for i = 1, #lanes do
    steps = pick(lanes[i], batches, others)
    if steps[1] then
      break
    end
  end
  local held = start(holder, steps)
  local record = steps[1] and cmsgpack.pack('', {}, held) or cmsgpack.pack(waiter, lanes, held)
  if record ~= hold.record then
    end_idling(hold)
    redis.call('HSET', prefix .. 'holds', holder, record)
  end
  if steps[1] then
    go_to_work(lanes, hold.lanes)
  else
    go_idle(lanes)
  end
  return steps
end

-- Returns the claims or, with none, the milliseconds after which to look again.
function operations.finish_and_claim()
  local holder, paused = take(), save_outcomes(take())
  if paused then
    return refuse('paused', paused)
  elseif stopped then
    refill()
  end
  if not ARGV[taken + 1] then
    return do_deferred()
  end
  local hold, steps = hold_of(holder), {}
  if hold then
    steps = held_steps(holder, hold)
    steps = steps[1] and steps or claim(holder, hold)
  end
  return steps[1] and {describe(steps)} or math.ceil(1000 * math.min(math.max(next_look - now, 0), GRACE_PERIOD))
end
