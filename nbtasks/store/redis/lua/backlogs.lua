-- The lanes of steps that have needs. `list_needs_lane` in records.lua keeps the list of them.

local function add_backlog(found, lane)
  local key = prefix .. 'lane:' .. lane
  local score = redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if score then
    found[#found + 1] = {lane, math.floor(tonumber(score)), redis.call('ZCARD', key)}
  end
  return score
end

-- Each lane with its best priority and its length.
function operations.backlogs()
  local found = {}
  for i = taken + 1, #ARGV do
    local list = prefix .. 'needs-lanes:' .. ARGV[i]
    for _, lane in ipairs(redis.call('SMEMBERS', list)) do
      if not add_backlog(found, lane) then -- its last entry was set aside
        redis.call('SREM', list, lane)
      end
    end
  end
  for i = taken + 1, found[1] and #ARGV or 0 do
    add_backlog(found, ARGV[i])
  end
  return found
end

function operations.wake()
  wake_all(take())
end
