/* Reads the store's XML, through expat. */
#pragma once

#include "volume/s3/module.h"

bool sf_parse_xml(const uint8_t *xml, size_t size, sf_xml_visitor visit, void *context);
