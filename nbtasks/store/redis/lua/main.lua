-- Every script ends with this file. A call that must not be done twice has a serial number: its repeat gets the
-- first reply. With an empty list for a reply, nothing was done.

local serial, once_key = ARGV[5], prefix .. 'once:' .. waiter
if serial ~= '' then
  local last_serial, last_result = cmsgpack.unpack(redis.call('GET', once_key) or '')
  if last_serial == serial then
    return {'', last_result}
  end
end

local result = operations[ARGV[1]]() or false
release()
commit()
if serial ~= '' and reply[1] == '' and (type(result) ~= 'table' or result[1]) then
  redis.call('SET', once_key, cmsgpack.pack(serial, result), 'EX', 10 * GRACE_PERIOD)
end
reply[2] = result
return reply
