-- The few reads that need a script, and listening for a wake-up.

-- The seconds until more will be queued, and then each queue with its first ticket.
function operations.ready()
  local due = tonumber(redis.call('ZRANGE', prefix .. 'delayed', 0, 0, 'WITHSCORES')[2]) or math.huge
  for _, gate in ipairs(redis.call('HVALS', prefix .. 'gates')) do
    local ok, _, wake = pcall(struct.unpack, GATE_FORMAT, gate)
    due = math.min(due, ok and wake or 0)
  end
  local found = {tostring(has_deferred() == 1 and 0 or math.max(due - now, 0))}
  for _, queue in ipairs(redis.call('HKEYS', prefix .. 'depths:')) do
    local ticket = redis.call('ZRANGE', prefix .. 'lane:' .. queue, 0, 0)[1]
    found[#found + 1] = ticket and {queue, ticket}
  end
  return found
end

local function with_waiter(waiters)
  return string.find(waiters, waiter, 1, true) and waiters or waiters .. waiter
end

function operations.listen_to_runs()
  for i = taken + 1, #ARGV do
    local run = run_of(ARGV[i])
    if run then
      run.listeners, run.dirty = with_waiter(run.listeners), true
    end
  end
end

-- These two say whether there is still something to wait for.

function operations.listen_to_step()
  local run = run_of(take())
  local step = run and step_of(run, take())
  if step and step[STATE] < SUCCESS then
    step[LISTENERS] = with_waiter(step[LISTENERS])
    change(step)
    return true
  end
end

function operations.listen_to_log()
  local run = run_of(take())
  if run and run.events <= tonumber(take()) then
    run.listeners, run.dirty = with_waiter(run.listeners), true
    return true
  end
end
