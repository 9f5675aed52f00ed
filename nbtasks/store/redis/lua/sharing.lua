-- Picking more steps for an executor that runs several at once.

local function set_of(items)
  local set = {}
  for i = 1, #items do
    set[items[i]] = true
  end
  return set
end

local gate_names, wanted_tasks, skipped_runs -- of the request

local function is_wanted(step)
  return wanted_tasks[step[TASK]] and bit.band(step[FLAGS], ALONE) == 0 and cap_of(step) > 0
    and not skipped_runs[step[RUN].id]
end

-- The steps at the front that cannot start, the wanted ones after them, and another that came before any of those.
local function gather(turn, most)
  local refused, picked, seen, window = {}, {}, 0, 1
  repeat
    local steps, count = steps_in_turn(turn, seen, window)
    seen = seen + count
    for _, step in ipairs(steps) do
      local can_start, has_rate_limit = not (is_halted(step[RUN]) or must_wait(step)), interval_of(step) ~= 0
      if picked[1] and (has_rate_limit or not can_start or not is_wanted(step)) then
        return refused, picked
      elseif not can_start then
        refused[#refused + 1] = step
      elseif not is_wanted(step) then
        return refused, picked, step
      elseif most > 0 then
        local gate = gate_name_of(step)
        picked[#picked + 1], running[gate] = step, running[gate] + 1
      end
      if can_start and (has_rate_limit or #picked >= most) then
        return refused, picked
      end
    end
    local is_exhausted = count < window or turn.only_ticket
    window = math.min(8 * window, PIECE - seen)
    if picked[1] then
      window = math.min(window, most - #picked, room_for(picked[#picked]))
    end
  until is_exhausted or window <= 0
  return refused, picked
end

-- From the gate's queued steps of the best priority, without reading through those of skipped runs.
local function pick_at_gate(lane, gate, most)
  local turn = next_turn('capped:' .. lane .. '\0' .. gate, QUEUED)
  while turn do
    local refused, picked, other = gather(turn, most)
    turn_away(refused)
    if not other or not skipped_runs[other[RUN].id] or turn.only_ticket then
      return picked
    end
    write_tickets(turn.key)
    local ticket = struct.pack('>dc0c0', other[DUE], other[RUN].id, other[ID])
    turn.last = tonumber(redis.call('ZSCORE', prefix .. turn.key, ticket))
  end
  return {}
end

-- Also returns the step whose turn it is, if that is not wanted.
local function pick_more(lane, most)
  local turn = next_turn('lane:' .. lane, QUEUED)
  if not turn then
    return {}
  end
  local refused, picked, other = gather(turn, most)
  end_turn(turn, picked[1] and picked or refused)
  turn_away(refused)
  for i = 1, other and #gate_names or 0 do
    picked = pick_at_gate(lane, gate_names[i], most)
    if picked[1] then
      break
    end
  end
  if picked[1] and interval_of(picked[1]) ~= 0 then
    picked = {pass_gate(picked[1], is_wanted)}
  end
  return picked, other
end

-- Those of a hold's steps that it still has. One that this call has not read has not changed hands in it.
local function still_held(holder, held)
  local kept = {}
  for i = 1, #held, 2 do
    local run = runs[held[i]]
    local step = run and run.steps[held[i + 1]]
    local is_unread = run == nil or (run and step == nil)
    if is_unread or (step and step[STATE] == STARTED and step[HOLDER] == holder) then
      local count = #kept
      kept[count + 1], kept[count + 2] = held[i], held[i + 1]
    end
  end
  return kept
end

-- Returns whether others wait, the seconds after which to look again, the capped step that waits, and the claims.
function operations.finish_and_claim_more()
  local holder, paused = take(), save_outcomes(take())
  if paused then
    return refuse('paused', paused)
  elseif stopped then
    refill()
  end
  local serial, lanes, task_names, most, run_ids, its_gates = unpack(cmsgpack.unpack(take()))
  gate_names, wanted_tasks, skipped_runs = its_gates, set_of(task_names), set_of(run_ids)
  local hold = hold_of(holder)
  if not hold then
    return {0, 'inf', {describe({})}, describe({})}
  elseif hold.serial == serial then
    return {0, '0', {describe({})}, describe(held_steps(holder, {held = hold.newest}))}
  end
  queue_what_is_due()
  local steps, others_wait, waiting = {}, false, {}
  for _, lane in ipairs(lanes) do -- all of them, to see whether others wait
    local picked, other = pick_more(lane, steps[1] and 0 or most)
    steps, others_wait = steps[1] and steps or picked, others_wait or other ~= nil
    if other and bit.band(other[FLAGS], CAPPED + ALONE) == CAPPED then
      waiting = {other}
    end
  end
  local held = still_held(holder, hold.held)
  local newest = start(holder, steps)
  for i = 1, #newest do
    held[#held + 1] = newest[i]
  end
  end_idling(hold)
  redis.call('HSET', prefix .. 'holds', holder, cmsgpack.pack('', {}, held, serial, newest))
  local again = steps[1] and 0 or math.max(next_look - now, 0) -- there may be more
  return {others_wait and 1 or 0, tostring(again), {describe(waiting)}, describe(steps)}
end
