-- Runs of equal priority take turns, in a lane and among a task's throttled steps.
-- `Leases.finish_and_claim` gives the rule.
-- Here a run is known by its tickets' score. A turn is a place in a round: after `last`, up to `ends_with`.

local next_look = math.huge -- when there will be more to do: the next timer, or a time that has passed

-- The steps of these tickets from a sorted set.
local function steps_of(found, key, state)
  local which, steps = {}, {}
  for i = 1, #found do
    which[2 * i - 1], which[2 * i] = string.sub(found[i], 9, -7), string.sub(found[i], -6)
  end
  load_across_runs(which)
  for i = 1, #found do
    local run = runs[which[2 * i - 1]]
    local step = run and run.steps[which[2 * i]]
    if step and step[STATE] == state and string.sub(found[i], 1, 8) == struct.pack('>d', step[DUE]) then
      steps[#steps + 1] = step
    else
      set_aside('an entry of ' .. key)
      tickets[key], next_look = tickets[key] or {}, 0
      tickets[key][found[i]] = false
    end
  end
  return steps
end

local function beyond(score)
  return string.format('(%.17g', score)
end

local function first_score(key, from, to, ...)
  return tonumber(redis.call('ZRANGE', prefix .. key, from, to, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES', ...)[2])
end

-- At the best priority that has steps waiting, if any has.
local function next_turn(key, state)
  write_tickets(key)
  local front = redis.call('ZRANGE', prefix .. key, 0, 1)
  if not front[2] then
    return front[1] and {key = key, state = state, only_ticket = front[1]}
  end
  local oldest = tonumber(redis.call('ZSCORE', prefix .. key, front[1]))
  local priority = math.floor(oldest)
  local turn = {key = key, state = state, limit = beyond(priority + 1)}
  turn.stored = redis.call('HGET', prefix .. 'turns', string.format('%d ', priority) .. key)
  local newest = first_score(key, turn.limit, '-inf', 'REV') or oldest
  turn.ends_with = newest
  if turn.stored and #turn.stored == 16 then
    local last, ends_with = struct.unpack('<dd', turn.stored)
    if last == ends_with and last == oldest then -- it has had a round to itself, so those that came since are next
      ends_with = newest
    end
    ends_with = math.min(ends_with, newest)
    if last < ends_with and first_score(key, beyond(last), ends_with) then
      turn.last, turn.ends_with = last, ends_with
    end
  end
  return turn
end

-- Up to `count` steps of the turn's priority, from the run whose turn it is, and how many tickets there were.
local function steps_in_turn(turn, skip, count)
  local found
  if turn.only_ticket then
    found = skip == 0 and {turn.only_ticket} or {}
  else
    local from = turn.last and beyond(turn.last) or '-inf'
    found = redis.call('ZRANGE', prefix .. turn.key, from, turn.limit, 'BYSCORE', 'LIMIT', skip, count)
  end
  return steps_of(found, turn.key, turn.state), #found
end

-- Moves on past the runs of these steps.
local function end_turn(turn, served)
  local last = turn.last
  for i = #served, 1, -1 do
    if served[i][RUN].total > 1 or served[i][RETRIES] > 0 then
      last = tonumber(score_of(served[i]))
      break
    end
  end
  local place = last and struct.pack('<dd', last, math.max(last, turn.ends_with or last))
  if place and place ~= turn.stored then
    redis.call('HSET', prefix .. 'turns', string.format('%d ', math.floor(last)) .. turn.key, place)
  end
end
